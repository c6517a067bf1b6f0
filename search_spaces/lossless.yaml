# Only variants that compute what the original does. They pass the gate on any amount of data.
quantization: [none]
pruning: [0]
downsampling: [0]
precision: [fp32]
