# One router, one group of two CPU ranks, and what watches them. See docs/containers.md.
name: shardline

x-environment: &environment
  SHARDLINE_SHARD_SECRET: ${SHARDLINE_SHARD_SECRET:?set it to a random string}
  SHARDLINE_OTLP_TRACES_ENDPOINT: http://jaeger:4317
  HF_TOKEN:

x-shardline: &shardline
  build:
    context: ../..
    dockerfile: deploy/Dockerfile
    target: cpu
  environment: *environment
  restart: unless-stopped
  stop_grace_period: 70s  # the router drains for up to 60 s
  read_only: true
  cap_drop: [ALL]
  tmpfs: [/tmp]
  volumes: [cache:/cache]

services:
  router:
    <<: *shardline
    command:
      - router
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --shard-endpoint=tcp://[::]:5560
    environment:
      <<: *environment
      SHARDLINE_API_KEY:
    ports: [127.0.0.1:50051:50051, 127.0.0.1:8000:8000]
    # Compose stops dependants first, so the router drains while its shards and Jaeger still run.
    depends_on: [shards]
    healthcheck:
      # No argument has a space, since podman's Docker API would split it there. Docker may
      # give every container a proxy, which this must not use.
      test: [CMD, python, -c, "r=__import__('urllib.request').request;r.build_opener(r.ProxyHandler({})).open('http://localhost:8000/health')"]
      interval: 5s
      start_period: 1h  # the shards' download

  # One container for both ranks, since they share memory only within a network namespace. Its
  # supervisor replaces a rank that dies, and holds the KV cache meanwhile.
  shards:
    <<: *shardline
    command: [shard, --router=tcp://router:5560, --local-ranks=2]
    depends_on: [jaeger]

  jaeger:
    image: jaegertracing/jaeger:2.11.0
    ports: [127.0.0.1:16686:16686]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: [127.0.0.1:9090:9090]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../chart/alerts.yaml:/etc/prometheus/alerts.yaml:ro

  grafana:
    image: grafana/grafana:12.3.1
    ports: [127.0.0.1:3000:3000]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/shardline.json
    volumes:
      - ./grafana-sources.yaml:/etc/grafana/provisioning/datasources/shardline.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/shardline.yaml:ro
      - ../dashboard.json:/etc/grafana/dashboards/shardline.json:ro

volumes:
  cache:
