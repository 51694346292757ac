model: ../model
replicas: 2
quantize: int8
