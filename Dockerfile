# The gradwire program, without Python or LibTorch. docs/guide/install.md says how to run it.

ARG BASE=debian:12-slim

FROM $BASE AS build
WORKDIR /src
COPY packages.txt ./
RUN apt-get update \
 && sed -n '/^# To build the C++/,/^$/{/^[a-z]/p}' packages.txt >/tmp/packages \
 && DEBIAN_FRONTEND=noninteractive xargs -a /tmp/packages \
      apt-get install -y --no-install-recommends
COPY . ./
RUN cmake -S . -B /build -G Ninja -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=16 \
 && cmake --build /build --parallel "$(nproc)" \
 && cmake --install /build --component program --strip

FROM $BASE
# curl is for the chart's Job that stores a token.
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      curl libcpp-httplib0.11 libhwy1 libprometheus-cpp-core1.0 librocksdb7.8 libsodium23 \
      libspdlog1.10 libxxhash0 libzmq5 \
 && rm -rf /var/lib/apt/lists/* \
 && groupadd --gid 10001 gradwire \
 && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /var/lib/gradwire gradwire \
 && install -d -o 10001 -g 10001 /var/lib/gradwire
COPY --from=build /usr/local/bin/gradwire /usr/local/bin/
COPY LICENSE /usr/local/share/doc/gradwire/
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
# Fails the build if the list above lacks a library.
RUN gradwire --version
ENV GRADWIRE_LISTEN=0.0.0.0:7600 GRADWIRE_HTTP=0.0.0.0:7700
EXPOSE 7600 7700
ENTRYPOINT ["gradwire"]
CMD ["serve", "--data-dir", "/var/lib/gradwire"]
