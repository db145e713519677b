// A reader of the directory that `rowdelta follow` keeps fresh. ir/shared.md is the contract.
// It needs no torch. Give each thread a SharedDirectory of its own: the locks belong to its file.

#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <system_error>

// A whole file, open and mapped.
class File {
 public:
  explicit File(const std::filesystem::path& path) : size_(std::filesystem::file_size(path)) {
    descriptor_ = open(path.c_str(), O_RDWR | O_CLOEXEC);
    void* mapped = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
    if (mapped == MAP_FAILED) throw std::runtime_error("cannot map " + path.string());
    bytes_ = static_cast<char*>(mapped);
  }
  File(const File&) = delete;
  ~File() {
    munmap(bytes_, size_);
    close(descriptor_);
  }

  char* at(int64_t offset, int64_t length) const {
    if (offset < 0 || length < 0 || length > size_ - offset) {
      throw std::runtime_error("a file of the shared directory is cut short");
    }
    return bytes_ + offset;
  }

  std::atomic_ref<int64_t> word(int64_t offset) const {
    return std::atomic_ref(*reinterpret_cast<int64_t*>(at(offset, 8)));
  }

  // F_RDLCK, F_WRLCK or F_UNLCK. It never waits, and returns whether it has the lock.
  bool lock(short type, int64_t byte) const {
    struct flock request = {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    if (fcntl(descriptor_, F_OFD_SETLK, &request) == 0) return true;
    if (errno == EAGAIN) return false;
    throw std::system_error(errno, std::generic_category(), "cannot lock");
  }

  bool others_hold(int64_t byte) const {
    struct flock request = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    return fcntl(descriptor_, F_OFD_GETLK, &request) == 0 && request.l_type != F_UNLCK;
  }

 private:
  int64_t size_;
  int descriptor_;
  char* bytes_;
};

struct State {
  std::filesystem::path generation;  // the folder of its program and tensors
  std::string run_id;
  int64_t seq;
};

class SharedDirectory {
 public:
  // It waits until another process is present, since that one has checked the directory.
  explicit SharedDirectory(const std::filesystem::path& path)
      : path_(path), control_(once_made(path / "rowdelta.control")) {
    while (!try_to_join()) usleep(100'000);
    if (std::memcmp(control_.at(0, 8), "rowdelta", 8) != 0 || control_.word(kFormat) != 1) {
      throw std::runtime_error(path.string() + " is no shared directory of format 1");
    }
  }

  // Calls action(state) while no commit is being written.
  template <typename Action>
  auto read(Action action) {
    while (!try_to_enter()) usleep(100);
    struct Exit {
      SharedDirectory* directory;
      ~Exit() { directory->leave(); }
    } exit{this};
    return action(state());
  }

 private:
  enum Lock { kJoining, kPresent, kWriter, kLeader, kSides };
  enum Offset { kFormat = 8, kTurn = 16, kSide = 24, kStates = 4096, kNoteBytes = 256 << 10 };
  enum Phase { kOpen, kClosing, kWriting };
  static constexpr int64_t kBlock = 256;

  static std::filesystem::path once_made(const std::filesystem::path& control) {
    while (!exists(control) || file_size(control) < kStates + 4 * kNoteBytes) usleep(100'000);
    return control;
  }

  int64_t turn() const { return control_.word(kTurn); }

  bool try_to_join() {
    if (!control_.lock(F_WRLCK, kJoining)) return false;
    bool has_joined = control_.others_hold(kPresent) && control_.lock(F_RDLCK, kPresent);
    control_.lock(F_UNLCK, kJoining);
    return has_joined;
  }

  bool try_to_enter() {
    int64_t before = turn();
    if (before % 4 != kOpen) {
      if (control_.lock(F_WRLCK, kWriter)) recover();  // nobody had it, so the writer has died
      return false;
    }
    side_ = kSides + control_.word(kSide) % 2;
    control_.lock(F_RDLCK, side_);
    if (turn() == before) return true;
    leave();
    return false;
  }

  void leave() { control_.lock(F_UNLCK, side_); }

  void recover() try {
    if (turn() % 4 == kWriting && has_state()) undo();
    control_.word(kTurn) = turn() / 4 * 4 + kOpen;
    control_.lock(F_UNLCK, kWriter);
  } catch (...) {
    control_.lock(F_UNLCK, kWriter);
    throw;
  }

  void undo() {
    File journal(state().generation / "journal"), weights(state().generation / "weights");
    if (journal.word(0) != turn() / 4) return;  // it is of a write that was finished
    int64_t count = journal.word(16), numbers = 24, blocks = numbers + 8 * count;
    for (int64_t i = 0; i < count; ++i) {
      char* target = weights.at(journal.word(numbers + 8 * i) * kBlock, kBlock);
      std::memcpy(target, journal.at(blocks + i * kBlock, kBlock), kBlock);
    }
  }

  int64_t note() const { return kStates + turn() / 4 % 2 * kNoteBytes; }
  bool has_state() const { return control_.word(note() + 8) > 0; }

  State state() const {
    if (!has_state()) throw std::runtime_error("no commit has been applied yet");
    int64_t generation = control_.word(note() + 24), length = control_.word(note() + 40);
    return {path_ / ("rowdelta-generation-" + std::to_string(generation)),
            std::string(control_.at(note() + 48, length), length), control_.word(note() + 32)};
  }

  std::filesystem::path path_;
  File control_;
  int64_t side_ = kSides;
};
