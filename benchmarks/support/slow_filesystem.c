// A read-only FUSE view of a directory that delays each read request, as a network filesystem does.
// Usage: slow_filesystem SOURCE DELAY_US MOUNT_POINT
#define FUSE_USE_VERSION 312
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <stdlib.h>
#include <unistd.h>

static int source;
static useconds_t delay_us;

static const char *make_relative(const char *path) { return path[1] ? path + 1 : "."; }

static void *configure(struct fuse_conn_info *connection, struct fuse_config *config) {
    // Pages stay cached between opens, and many requests may be outstanding, as on NFS and Lustre.
    config->kernel_cache = 1;
    connection->max_background = connection->congestion_threshold = 128;
    return NULL;
}

static int get_attributes(const char *path, struct stat *status, struct fuse_file_info *file) {
    return fstatat(source, make_relative(path), status, 0) ? -errno : 0;
}

static int list_directory(const char *path, void *buffer, fuse_fill_dir_t fill, off_t offset,
                          struct fuse_file_info *file, enum fuse_readdir_flags flags) {
    DIR *directory = fdopendir(openat(source, make_relative(path), O_RDONLY));
    if (!directory) return -errno;
    for (struct dirent *entry; (entry = readdir(directory));) fill(buffer, entry->d_name, NULL, 0, 0);
    return closedir(directory);
}

static int open_file(const char *path, struct fuse_file_info *file) {
    int descriptor = openat(source, make_relative(path), O_RDONLY);
    file->fh = descriptor;
    return descriptor < 0 ? -errno : 0;
}

static int read_file(const char *path, char *buffer, size_t size, off_t offset, struct fuse_file_info *file) {
    usleep(delay_us);
    ssize_t count = pread(file->fh, buffer, size, offset);
    return count < 0 ? -errno : count;
}

static int close_file(const char *path, struct fuse_file_info *file) { return close(file->fh); }

int main(int argc, char **argv) {
    static const struct fuse_operations operations = {
        .init = configure, .getattr = get_attributes, .readdir = list_directory,
        .open = open_file, .read = read_file, .release = close_file,
    };
    source = open(argv[1], O_RDONLY);
    delay_us = atoi(argv[2]);
    char *arguments[] = {argv[0], argv[3], "-f", "-o", "ro,allow_other,max_threads=128,max_idle_threads=128"};
    return fuse_main(5, arguments, &operations, NULL);
}
