"""An emulated SSD, and the tests that run the tools on it or on a made-up machine."""
