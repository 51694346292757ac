"""Matrix products and paged attention.

`reference` defines each kernel's result in plain torch. `cpu` and `gpu` hold the fast versions.
"""
