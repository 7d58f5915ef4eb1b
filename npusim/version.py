"""The release."""

__version__ = "2.1.0"
