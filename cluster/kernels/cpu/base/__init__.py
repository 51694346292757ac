"""What every kernel is built from: vectors, tiles, threads, memory and the compiler."""
