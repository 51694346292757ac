"""Transformers' definition of a model: built without weights, traced, and refused if need be."""
