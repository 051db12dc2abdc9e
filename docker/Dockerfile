# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t bnb_ops:cpu . && docker run --rm bnb_ops:cpu
#   docker build -f docker/Dockerfile --target cuda -t bnb_ops:cuda . && docker run --rm --gpus all bnb_ops:cuda
FROM ubuntu:24.04 AS cpu
WORKDIR /bnb_ops
COPY . .
ENV BNB_OPS_BACKEND=cpu
RUN docker/build.sh
CMD ["docker/check.sh"]

FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS cuda
# Empty for every generation, since no GPU is present while an image builds.
ARG TORCH_CUDA_ARCH_LIST=""
WORKDIR /bnb_ops
COPY . .
ENV BNB_OPS_BACKEND=cuda
RUN docker/build.sh
CMD ["docker/check.sh"]
