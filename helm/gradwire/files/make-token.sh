# shellcheck shell=sh
# Puts a new admin secret under KEY in the Secret at SECRET_URL, unless there is one.
# The working directory has the service account's token and the cluster's certificate.
api() {
  curl --silent --show-error --fail --max-time 60 --cacert ca.crt \
    --oauth2-bearer "$(cat token)" "$@" "$SECRET_URL?pretty=false"
}

secret=$(api)
if printf %s "$secret" | grep -o '"data":{[^}]*' | grep -qF "\"$KEY\":"; then
  echo "The Secret already has a token."
  exit
fi
# The version makes the patch fail if another pod has been quicker.
version=$(printf %s "$secret" | grep -o '"resourceVersion":"[^"]*"')
token=$(gradwire token)
printf '{"metadata":{%s},"stringData":{"%s":"%s"}}' "$version" "$KEY" "$token" |
  api --request PATCH --header 'Content-Type: application/merge-patch+json' \
    --data-binary @- --output /dev/null
echo "The Secret now has a token."
