# A 3×3 convolution of ResNet-50's third stage, through the image-to-column load.
hardware: ascend910b2
kernel: conv2d
params: {shape: [4, 128, 28, 28], filter_shape: [128, 128, 3, 3], padding: 1}
