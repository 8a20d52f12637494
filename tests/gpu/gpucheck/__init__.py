"""The runner of the GPU bundle; see docs/internals/testing.md. Only the Python package's cases need
more than the standard library. To add a case, add a line to the table in cases.py."""
