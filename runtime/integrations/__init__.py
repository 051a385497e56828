"""What makes other libraries treat an installed model right. `patches.py` lists every change to them."""
