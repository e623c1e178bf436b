"""The package's version, for modules that must not import the package's other names."""

__version__ = "0.2.0"
