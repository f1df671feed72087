"""The table codec: `columns` converts cells to float values, and `tokenizers` converts values to tokens."""
