"""Speed and memory, each as a ratio within one run. See docs/performance.md."""
