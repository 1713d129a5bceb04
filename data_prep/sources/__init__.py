"""Readers that convert each input format to an `ImageCollection`.

To add a format, write a module in this package and register it in `readers.READERS`.
"""
