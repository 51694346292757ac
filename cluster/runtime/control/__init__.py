"""The control plane: recovery, moves and rebalancing. It knows neither Ray nor the wall clock."""
