FROM base
RUN useradd dev
COPY --chown=dev --chmod=755 leap /app/
WORKDIR /app
