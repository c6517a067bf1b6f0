# An image model, for batch jobs. Put a few hundred photos or more into photos/ beside this file.
# Without labels, a variant is judged by how often it agrees with the original.
name: photos
model: timm:resnet18.a1_in1k
data: photos
metric: agreement
objective: throughput
