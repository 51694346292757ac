"""The types of quantized codes. A codec is all that knows how its type is packed and decoded."""
