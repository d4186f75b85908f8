# endlens in front of vLLM. Only endlens has a port, so no client can go around it.
services:
  guard:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: ["--upstream", "http://engine:8000"]
    environment:
      ENDLENS_API_KEY: ${ENDLENS_API_KEY:?Set the key that clients must send}
    ports: ["127.0.0.1:8000:8000"]
    volumes:
      # A folder: a mounted file would keep its old content when a new guard takes its name.
      - ./guards:/guards:ro
      - guard-cache:/home/endlens/.cache
    depends_on: [engine]
    stop_grace_period: 40s
    restart: unless-stopped

  engine:
    image: vllm/vllm-openai
    command: ["--model", "${MODEL:?Set the model that the guard was fitted on}"]
    shm_size: 4g
    volumes: ["engine-cache:/root/.cache"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
    restart: unless-stopped

volumes:
  guard-cache:
  engine-cache:
