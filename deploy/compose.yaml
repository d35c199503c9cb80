# export XINF_API_KEY=$(openssl rand -hex 32); docker compose -f deploy/compose.yaml up
services:
  xinf:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    image: xinf
    environment:
      XINF_API_KEY: ${XINF_API_KEY:?set it to a long random secret}
      HF_TOKEN:
    ports:
      - 127.0.0.1:9997:9997 # keys travel in the clear, so publish it through a TLS proxy
    volumes:
      - data:/data
    init: true
    restart: unless-stopped
    stop_grace_period: 40s # more than XINF_DRAIN_SECONDS
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # gpus: all

volumes:
  data:
