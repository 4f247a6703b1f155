import sys

from nbgpu.cli import main

sys.exit(main())
