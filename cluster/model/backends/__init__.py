"""What differs between devices, behind the interface in `base.py`."""
