"""Pure functions from a recording to numbers and findings."""
