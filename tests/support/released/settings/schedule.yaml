model: ../model
schedule:
  laptop: [0, 3]
  desktop: [3, 4]
