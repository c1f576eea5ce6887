# An image with the `sparsekv` command. Build it from the repository's root:
#   docker build --file deploy/Dockerfile --tag sparsekv:0.2.0 .

# Any image of Debian 12.
ARG BASE=debian:12-slim

FROM ${BASE} AS build
WORKDIR /src
# The packages have a layer of their own, so that a change of the source does not install them again.
COPY scripts/image.sh scripts/packages.sh scripts/
RUN scripts/image.sh packages
COPY . .
RUN scripts/image.sh build && scripts/image.sh collect build/bin/sparsekv /out

FROM ${BASE}
COPY --from=build /out/packages.txt /out/LICENSE /usr/share/doc/sparsekv/
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive xargs --arg-file=/usr/share/doc/sparsekv/packages.txt \
        apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* \
    && install -d -o 65532 -g 65532 /data
COPY --from=build /out/sparsekv /usr/local/bin/sparsekv
# A number, since Kubernetes cannot tell from a name that the user is not root.
USER 65532:65532
WORKDIR /data
ENTRYPOINT ["sparsekv"]
CMD ["--help"]
