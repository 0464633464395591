"""A reader and a writer for each annotation format.

A reader's `find_sources` recognizes its layout, and its `read` returns the `RawAnnotations` of one source.
"""
