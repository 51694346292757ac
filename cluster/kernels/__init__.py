"""Matrix products and paged attention.

`reference` says in plain torch what each kernel must compute. `cpu` and `gpu` compute it quickly.
"""
