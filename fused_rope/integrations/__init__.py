"""Puts the kernels into models that were written with other libraries."""
