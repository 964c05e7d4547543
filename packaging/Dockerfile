# From the root of the repository:
#   docker build -t hayase -f packaging/Dockerfile .
# To take the output of packaging/build-static, and compile nothing, add:
#   --build-context static=target/static/amd64/root

ARG RUST_IMAGE=rust:1.95-bookworm

# It cross-compiles, so another --platform needs no emulator.
FROM --platform=$BUILDPLATFORM $RUST_IMAGE AS build
ARG TARGETARCH
ARG SOURCE_COMMIT
COPY . /source
RUN /source/packaging/build-static --install-tools --arch "$TARGETARCH" --output /built && rm -rf /source/target

FROM scratch AS static
COPY --from=build /built/root /

FROM scratch
LABEL org.opencontainers.image.title="Hayase" \
      org.opencontainers.image.description="A Kafka-compatible broker" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=static / /
# The user of the apache/kafka image. The group is for platforms that assign a user of their own.
COPY --from=static --chown=1000:0 /var/lib/kafka /var/lib/kafka
USER 1000:1000
ENV PATH=/usr/bin HAYASE_CONTAINER=true
WORKDIR /tmp
VOLUME /var/lib/kafka/data
EXPOSE 9092
HEALTHCHECK --interval=5s --timeout=10s --start-period=5m CMD ["hayase", "health"]
ENTRYPOINT ["hayase"]
CMD ["serve"]
