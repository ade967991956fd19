"""The few vector operations that the tiles are written against, in one file for each instruction set."""
