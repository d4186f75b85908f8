# From the repository's root: docker build --file deploy/Dockerfile --tag endlens .
FROM python:3.11-slim

WORKDIR /build
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN pip install --no-cache-dir --constraint constraints.txt ".[serve]" \
    && useradd --create-home endlens \
    && install --directory --owner endlens /home/endlens/.cache

USER endlens
WORKDIR /home/endlens
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["endlens", "serve", "--host", "0.0.0.0", "--guard", "/guards/guard.safetensors"]
