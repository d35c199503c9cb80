# From the repository's root:  docker build -f deploy/Dockerfile -t xinf .
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY xinf xinf
RUN python -m venv /opt/xinf && /opt/xinf/bin/pip install --no-cache-dir .

FROM python:3.12-slim
RUN useradd --uid 10001 --create-home xinf && install -d -o xinf -g xinf -m 700 /data
COPY --from=build /opt/xinf /opt/xinf
ENV PATH=/opt/xinf/bin:$PATH XINF_HOME=/data/xinf HF_HOME=/data/huggingface
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 9997
# The empty ProxyHandler keeps HTTP_PROXY out of it.
HEALTHCHECK --start-period=30s \
    CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:9997/health/ready')"]
ENTRYPOINT ["xinf"]
# This address needs a key: pass XINF_API_KEY, or first run `keys create admin --role admin`.
CMD ["serve", "--host", "0.0.0.0"]
