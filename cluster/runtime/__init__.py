"""Everything that touches Ray: connecting, surveying nodes, placing actors and driving them."""
