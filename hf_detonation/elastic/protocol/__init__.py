"""The rules by which nodes commit rounds and change views. Nothing here does input or output, or reads a clock."""
