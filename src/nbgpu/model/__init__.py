"""Plain data and the file formats. Imports nothing else of nbgpu."""
