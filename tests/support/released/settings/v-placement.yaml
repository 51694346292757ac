model: ../model
chunks: 2
placement: v
offsets: [[0, 0], [0, 0]]
recompute:
  ranges: [{first: 0, count: 1, option: full}, {first: 2, count: null, option: selective}]
