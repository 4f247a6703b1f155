"""Text, HTML, charts and exports."""
