"""The Cells of the memories that `config/model/memories.py` declares. `Memory` describes how they are called."""
