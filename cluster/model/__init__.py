"""One stage of one model, run through Transformers' own definition of it. No Ray here."""
