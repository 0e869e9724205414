ARG BASE=debian:trixie-slim

FROM ${BASE} AS runtime
# pyverbs must match the system's libibverbs, so it is Debian's, and so is Python.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        python3 python3-pyverbs ibverbs-providers ibverbs-utils perftest libcap2-bin \
    && rm -r /var/lib/apt/lists/*

FROM runtime AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-venv
RUN python3 -m venv --system-site-packages /opt/gpuferry
COPY pyproject.toml README.md /source/
COPY clients/python /source/clients/python
COPY service /source/service
# Further requirements for pip. NVIDIA's drivers before 580 need "cuda-bindings<13".
ARG REQUIREMENTS=""
RUN /opt/gpuferry/bin/pip install --no-cache-dir /source ${REQUIREMENTS}

FROM runtime
RUN groupadd --gid 7470 gpuferry \
    && useradd --uid 7470 --gid 7470 --home-dir /tmp --shell /usr/sbin/nologin gpuferry \
    && install --directory --owner 7470 --group 7470 /run/gpuferry /run/gpuferry-tenants \
    && install -D /usr/bin/setpriv /usr/local/libexec/setpriv \
    && setcap cap_ipc_lock=p /usr/local/libexec/setpriv
COPY deploy/image/with-ipc-lock /usr/local/bin/
COPY --from=build /opt/gpuferry /opt/gpuferry
ENV PATH=/opt/gpuferry/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# By number, or Kubernetes cannot check runAsNonRoot.
USER 7470:7470
HEALTHCHECK --interval=30s --timeout=15s --start-period=60s CMD ["gpuferry", "status"]
CMD ["gpuferryd"]
