# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t bnb_ops:cpu . && docker run --rm bnb_ops:cpu
#   docker build -f docker/Dockerfile --target cuda -t bnb_ops:cuda . && docker run --rm --gpus all bnb_ops:cuda
FROM gcc:16-trixie AS cpu
WORKDIR /bnb_ops
COPY . .
ENV BNB_OPS_BACKEND=cpu
RUN docker/build.sh
CMD ["docker/check.sh"]

FROM gcc:16-trixie AS cuda
COPY --from=nvidia/cuda:13.0.2-devel-ubuntu24.04 /usr/local/cuda-13.0 /usr/local/cuda
# This nvcc refuses GCC 16, so it gets Debian's own compiler.
ENV CUDAHOSTCXX=/usr/bin/g++-14 NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Empty for every generation, since no GPU is present while an image builds.
ARG TORCH_CUDA_ARCH_LIST=""
WORKDIR /bnb_ops
COPY . .
ENV BNB_OPS_BACKEND=cuda
RUN docker/build.sh
CMD ["docker/check.sh"]
