"""Where the rows of a table are stored, and how to read and write them."""
