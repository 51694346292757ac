"""The modules that replace parts of Transformers' layers."""
