"""Runnable examples. This file lets the tests import them."""
