# Starts SeaweedFS with nothing but S3 open to the cluster: its other ports serve objects without credentials.

# weed shell exits 0 whatever happens, so the listing is what tells.
ask() { echo "$1" | timeout 20 weed shell -master=127.0.0.1:9333 -filer=127.0.0.1:8888 2>/dev/null; }
has_bucket() { ask s3.bucket.list | grep -qw "$BUCKET"; }

prepare() {
  until wget -q -O /dev/null http://127.0.0.1:8333/healthz 2>/dev/null; do sleep 0.5; done
  until has_bucket; do ask "s3.bucket.create -name $BUCKET"; done
  ask "fs.configure -locationPrefix=/buckets/$BUCKET/ -fsync -volumeGrowthCount=1 -apply" >/dev/null
  touch /tmp/prepared
}

rm -f /tmp/prepared
prepare &
exec weed -logtostderr=true server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 \
  -master.telemetry=false -master.volumeSizeLimitMB=256 -volume.max=0 -volume.preStopSeconds=0 \
  -s3 -s3.ip.bind=0.0.0.0 -s3.port=8333 -s3.port.iceberg=0 -s3.iam=false
