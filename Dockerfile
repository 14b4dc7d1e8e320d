FROM python:3.13-slim AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
# Dependencies come first, so that a change to the code reuses their layer.
COPY requirements.txt ./
RUN python -m venv --without-pip /opt/gateway \
    && python -m pip --python /opt/gateway install --no-deps --only-binary :all: -r requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY gateway gateway
COPY deploy/healthcheck.py /opt/gateway/
RUN python -m pip --python /opt/gateway install --no-deps . \
    && python -m pip --python /opt/gateway check \
    && chmod 644 /opt/gateway/healthcheck.py

FROM python:3.13-slim
COPY --from=build /opt/gateway /opt/gateway
# /tmp is the only place written to: files from the Hub, and the metrics of --workers.
ENV PATH=/opt/gateway/bin:$PATH GATEWAY_HOST=0.0.0.0 HF_HOME=/tmp/huggingface
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s \
    CMD ["python", "/opt/gateway/healthcheck.py"]
# No shell in between: the gateway itself gets SIGTERM, and drains.
ENTRYPOINT ["gateway"]
CMD ["serve"]
