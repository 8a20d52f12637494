from ssd.ssd import make_ssd  # noqa: F401
