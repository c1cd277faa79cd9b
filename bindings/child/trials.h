#pragma once

#include <string>
#include <vector>

using Arguments = std::vector<std::string>;
constexpr int kRefused = 10;  // any other failure is a crash

// FILE. These read no weight.
int try_model(const Arguments &arguments);
int try_vocabulary(const Arguments &arguments);
int try_projector(const Arguments &arguments);

// HEAD MODEL KIND. A head that is a part of the model's own file is named twice.
int try_head(const Arguments &arguments);

// PROJECTOR MODEL. The engine prepares media only with the projector's weights and the model's vocabulary.
int try_media(const Arguments &arguments);

// PROJECTOR MODEL THREADS. It reads the weights of both, and computes.
int try_speech(const Arguments &arguments);
