"""The runner of the GPU bundle; see docs/examples.md. Only the cases for the Python package need
more than the standard library. To add a case, add a line to the table in cases.py."""
