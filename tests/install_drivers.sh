#!/usr/bin/env bash
# Unpacks newer Vulkan software than Debian 12's into a folder, and changes nothing else.
set -euo pipefail
folder=$(realpath -m "$1")
mkdir -p "$folder"

# A lavapipe that has cooperative matrices, with the header and the validators that know them.
rm -rf "$folder/conda"
micromamba create --yes --quiet --prefix "$folder/conda" --channel conda-forge \
    'mesa-lavapipe=26.2' libvulkan-headers spirv-tools vulkan-validation-layers

# AMD's shader compiler has them from Mesa 23.3 on, which is in the backports of apt's own mirror.
. /etc/os-release
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod a+rwx "$work" && cd "$work" && mkdir -p lists/partial
mirror=$(apt-get indextargets --no-release-info --format '$(RELEASE) $(REPO_URI)' |
    awk -v release="$VERSION_CODENAME" '$1 == release && !found++ { print $2 }')
keyring=/usr/share/keyrings/debian-archive-keyring.gpg
echo "deb [signed-by=$keyring] $mirror $VERSION_CODENAME-backports main" >sources.list
apart=(-qq -o "Dir::Etc::sourcelist=$work/sources.list" -o Dir::Etc::sourceparts=-
    -o "Dir::State::lists=$work/lists" -o "Dir::Cache=$work")
apt-get "${apart[@]}" update
apt-get "${apart[@]}" download -t "$VERSION_CODENAME-backports" \
    mesa-vulkan-drivers libdrm-amdgpu1 libdrm2
for package in *.deb; do dpkg --extract "$package" "$folder/backports"; done
