"""Other libraries' RoPE functions under their own signatures, so that only the import changes."""
